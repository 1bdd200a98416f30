from prunelab.cli.app import main

main()
