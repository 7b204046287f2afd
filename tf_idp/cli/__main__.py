import sys

from tf_idp.cli import main

sys.exit(main())
