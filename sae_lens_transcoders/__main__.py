from sae_lens_transcoders.cli.main import main

raise SystemExit(main())
