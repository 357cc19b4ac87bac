from halfweight.cli import main

main()
