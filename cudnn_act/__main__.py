"""``python -m cudnn_act``."""

from cudnn_act.cli import main

raise SystemExit(main())
