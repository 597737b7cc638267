from flux_cmd.main import main

main()
