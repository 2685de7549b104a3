from voltray.cli import main

main()
