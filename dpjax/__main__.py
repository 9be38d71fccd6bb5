from dpjax._launch.cli import main

raise SystemExit(main())
