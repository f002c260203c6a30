from dsa_edge.cli.main import main

main()
