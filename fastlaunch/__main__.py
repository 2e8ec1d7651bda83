from fastlaunch.cli import main

raise SystemExit(main())
