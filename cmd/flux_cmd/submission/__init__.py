"""What the commands that submit jobs share. Each option is declared once, in its group."""
