from prime.cli.main import main

main()
