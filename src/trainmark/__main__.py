import sys

from trainmark.cli.main import main

sys.exit(main())
