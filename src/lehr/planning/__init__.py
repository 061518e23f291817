"""Memory, time, sizes and layouts, estimated by arithmetic so that the same run gets the same choices."""
