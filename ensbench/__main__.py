from ensbench.cli.main import main

raise SystemExit(main())
