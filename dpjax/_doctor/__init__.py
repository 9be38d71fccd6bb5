"""`dpjax doctor`: checks of the setup, the collectives and the devices of a job."""
