"""Who is in the cluster: its nodes, its clients and their jobs."""
