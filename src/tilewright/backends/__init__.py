"""Back ends translate the loop IR. They decide nothing."""
