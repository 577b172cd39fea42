"""Names for classes that put Welter's mixins before the class which the platform or the user has chosen.

vLLM takes its worker by name, and imports it in other processes. So a name here lists the classes,
and looking it up in this module builds their subclass.
"""

from vllm.utils.import_utils import resolve_obj_by_qualname


def name_of(*classes: str) -> str:
    """`classes` are qualified names, with the base last. A base that already has mixins is left as it is."""
    if classes[-1].startswith(f"{__name__}."):
        return classes[-1]
    return f"{__name__}.{'+'.join(classes).replace('.', '/')}"


def __getattr__(name: str) -> type:
    if "+" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    *mixins, base = (resolve_obj_by_qualname(each.replace("/", ".")) for each in name.split("+"))
    # vLLM adds a worker extension to a class's direct bases, and fails if an earlier engine made it an indirect one.
    return type(base.__name__, (*mixins, base, *base.__bases__), {"__module__": __name__})
