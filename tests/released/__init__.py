"""What earlier releases wrote, and the programs of their manuals, against this one."""
