import sys

from knaplab.cli import main

sys.exit(main())
