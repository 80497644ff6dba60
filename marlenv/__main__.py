"""`python -m marlenv`."""

import sys

from marlenv.cli.main import main

sys.exit(main())
