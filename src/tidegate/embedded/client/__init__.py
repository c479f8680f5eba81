"""What a driver, or a worker that submits, uses: the Engine protocol over the head."""
