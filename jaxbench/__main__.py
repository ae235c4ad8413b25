from jaxbench.cli.main import main

main()
