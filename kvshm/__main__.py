from kvshm._cli import main

main()
