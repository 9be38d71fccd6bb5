from dpjax._cli import main

raise SystemExit(main())
