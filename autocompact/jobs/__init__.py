"""The jobs. Each one's libraries are imported only when it runs."""
