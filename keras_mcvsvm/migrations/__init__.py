"""Everything that data stored by an earlier release needs in order to open or resume."""
