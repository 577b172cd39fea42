//! The part of `welter.h` that the example uses, behind types that free what they own.

use std::ffi::{c_void, CStr, CString};
use std::mem::size_of_val;
use std::os::raw::c_char;
use std::ptr::{null, null_mut};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const CPU: i32 = -1;

#[repr(i32)]
pub enum Layout {
    Palette = 1,
    Huffman = 2,
}

#[repr(i32)]
pub enum Role {
    Linear = 0,
    Swiglu = 1,
}

#[repr(C)]
pub struct Queue {
    device: i32,
    threads: i32,
    stream: *mut c_void,
}

#[repr(C)]
struct Source {
    names: *const *const c_char,
    count: usize,
    role: Role,
}

#[repr(C)]
#[derive(Default)]
struct MatrixInfo {
    out_features: i64,
    in_features: i64,
    bytes: usize,
    layout: i32,
}

#[repr(C)]
struct Product {
    x: *const c_void,
    y: *mut c_void,
    tokens: i64,
    bias: *const c_void,
    x_stride: i64,
    y_stride: i64,
}

type Handle = *mut c_void;

#[link(name = "welter")]
extern "C" {
    fn welter_last_error() -> *const c_char;
    fn welter_buffer_create(bytes: usize, device: i32, buffer: &mut Handle) -> i32;
    fn welter_buffer_data(buffer: Handle) -> *mut c_void;
    fn welter_buffer_destroy(buffer: Handle);
    fn welter_copy(to: *mut c_void, from: *const c_void, bytes: usize, queue: &Queue) -> i32;
    fn welter_bundle_open(path: *const c_char, bundle: &mut Handle) -> i32;
    fn welter_bundle_close(bundle: Handle);
    fn welter_matrix_load(
        bundle: Handle,
        source: &Source,
        layout: Layout,
        plan: Handle,
        queue: &Queue,
        matrix: &mut Handle,
    ) -> i32;
    fn welter_matrix_describe(matrix: Handle, info: &mut MatrixInfo) -> i32;
    fn welter_matrix_destroy(matrix: Handle);
    fn welter_workspace_bytes(matrix: Handle, product: &Product, bytes: &mut usize) -> i32;
    fn welter_multiply(matrix: Handle, product: &Product, workspace: *mut c_void, bytes: usize, queue: &Queue) -> i32;
}

fn check(status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(welter_last_error()) }.to_string_lossy().into()),
    }
}

/// An object of the library, and the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Owned {
    fn new(create: impl FnOnce(&mut Handle) -> i32, destroy: unsafe extern "C" fn(Handle)) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&mut handle))?;
        Ok(Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        unsafe { (self.1)(self.0) }
    }
}

impl Queue {
    /// On a GPU, its default stream. An engine would pass its own.
    pub fn on(device: i32) -> Self {
        Self { device, threads: 0, stream: null_mut() }
    }
}

/// BF16 values on a device.
pub struct Array<'q> {
    buffer: Owned,
    len: usize,
    queue: &'q Queue,
}

impl<'q> Array<'q> {
    fn uninitialised(len: usize, queue: &'q Queue) -> Result<Self> {
        let create = |buffer: &mut Handle| unsafe { welter_buffer_create(2 * len, queue.device, buffer) };
        Ok(Self { buffer: Owned::new(create, welter_buffer_destroy)?, len, queue })
    }

    fn data(&self) -> *mut c_void {
        unsafe { welter_buffer_data(self.buffer.0) }
    }

    pub fn upload(values: &[u16], queue: &'q Queue) -> Result<Self> {
        let array = Self::uninitialised(values.len(), queue)?;
        check(unsafe { welter_copy(array.data(), values.as_ptr().cast(), size_of_val(values), queue) })?;
        Ok(array)
    }

    pub fn download(&self) -> Result<Vec<u16>> {
        let mut values = vec![0; self.len];
        check(unsafe { welter_copy(values.as_mut_ptr().cast(), self.data(), 2 * self.len, self.queue) })?;
        Ok(values)
    }
}

pub struct Bundle(Owned);

impl Bundle {
    pub fn open(path: &str) -> Result<Self> {
        let path = CString::new(path)?;
        Owned::new(|bundle| unsafe { welter_bundle_open(path.as_ptr(), bundle) }, welter_bundle_close).map(Self)
    }

    pub fn load(&self, names: &[String], role: Role, layout: Layout, queue: &Queue) -> Result<Matrix> {
        let names = names.iter().map(|name| Ok(CString::new(name.as_str())?)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let source = Source { names: pointers.as_ptr(), count: pointers.len(), role };
        let (Owned(bundle, _), no_plan) = (&self.0, null_mut());
        let load =
            |matrix: &mut Handle| unsafe { welter_matrix_load(*bundle, &source, layout, no_plan, queue, matrix) };
        let mut matrix = Matrix { packed: Owned::new(load, welter_matrix_destroy)?, info: MatrixInfo::default() };
        check(unsafe { welter_matrix_describe(matrix.packed.0, &mut matrix.info) })?;
        Ok(matrix)
    }
}

pub struct Matrix {
    packed: Owned,
    info: MatrixInfo,
}

impl Matrix {
    pub fn in_features(&self) -> usize {
        self.info.in_features as usize
    }

    /// Allocates the output and the workspace each time. An engine would keep both.
    pub fn multiply<'q>(&self, x: &Array<'q>, tokens: usize) -> Result<Array<'q>> {
        if tokens.checked_mul(self.in_features()) != Some(x.len) {
            return Err("the input's width is not the matrix's".into());
        }
        let y = Array::uninitialised(tokens * self.info.out_features as usize, x.queue)?;
        let product =
            Product { x: x.data(), y: y.data(), tokens: tokens as i64, bias: null(), x_stride: 0, y_stride: 0 };
        let mut bytes = 0;
        check(unsafe { welter_workspace_bytes(self.packed.0, &product, &mut bytes) })?;
        let workspace = Array::uninitialised((bytes + 1) / 2, x.queue)?;
        check(unsafe { welter_multiply(self.packed.0, &product, workspace.data(), bytes, x.queue) })?;
        Ok(y)
    }
}
