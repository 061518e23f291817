"""One file for each kind of data, with its `Listing` and its `SourceData`. `lehr.corpus.recognise` picks."""
