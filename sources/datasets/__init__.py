"""One file or folder per data set, and the interface that they implement."""
