from foldrunner.cli.app import main

main()
