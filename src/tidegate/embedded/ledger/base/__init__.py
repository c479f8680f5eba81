"""What every part uses: ids, the time, commands, news, and the record of what has happened."""
