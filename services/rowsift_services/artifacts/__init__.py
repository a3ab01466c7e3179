"""Upload, import, download, and the view of every job."""
