"""Boosting on a Dask cluster. Dask is imported only once a Dask collection has been seen."""
