"""mPLUG."""
