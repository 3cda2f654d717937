"""What every package needs: findings, errors, units, options, files and child processes."""
