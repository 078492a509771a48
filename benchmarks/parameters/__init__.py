"""The accuracy of posteriors over parameters, against references."""
