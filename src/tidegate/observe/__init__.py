"""Ways of seeing what a cluster does, all made from its snapshot."""
