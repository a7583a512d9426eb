"""The same jobs, done with other libraries. Each library is imported only when it is measured."""
