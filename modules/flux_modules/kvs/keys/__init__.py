"""Keys, directories, links and namespaces, and watching them. Read ``requests.py`` first."""
