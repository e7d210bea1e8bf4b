"""Each option, declared once, with its checks and its name in each front end."""
