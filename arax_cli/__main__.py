import sys

from arax_cli.main import main

sys.exit(main())
