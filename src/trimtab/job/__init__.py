"""The resolved job: a recipe with its defaults filled in, its model files, its rows and its devices."""
