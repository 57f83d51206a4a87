"""Point-in-time aggregate features, target encoding, feature selection and the additive model."""
