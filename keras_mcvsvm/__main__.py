import sys

from keras_mcvsvm.cli import main

sys.exit(main())
