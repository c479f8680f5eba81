"""What follows when something is lost or must go. These parts keep no state of their own."""
