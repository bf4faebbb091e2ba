//! From what is wanted and what was seen to steps.
