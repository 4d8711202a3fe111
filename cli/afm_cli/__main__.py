from afm_cli.main import main

main()
