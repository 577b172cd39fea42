import sys

from welter.cli import main

sys.exit(main())
