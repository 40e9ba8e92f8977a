from autocompact.cli import main

raise SystemExit(main())
