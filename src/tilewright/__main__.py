from tilewright.cli.main import main

main()
