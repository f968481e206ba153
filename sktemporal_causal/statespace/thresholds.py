"""Every threshold of VTD, each with its reason."""

# Which columns are proxies.
# Bins are equally wide in normal scores. With 32, rounding adds 0.3% to a column's variance.
N_BINS = 32
OUTERMOST_SCORE = 2.75
# A column that the others explain this well is computed from them, perhaps with rounding, and has
# no error of its own.
REDUNDANT_SHARE = 0.995
# A finely measured column that repeats its last value this often has been carried forward.
CARRIED_SHARE = 0.25
# Being measured is a proxy only if it has this correlation with another column's value. Weaker
# links mostly tell which tests are ordered together.
TELLING_CORRELATION = 0.2
# The model reads at most this many, those that go best with the others. Its start costs their
# square, and by then the state is known almost exactly.
MOST_PROXIES = 128
# If the proxies have more factors than the state has room for, it is for those that confound. A
# proxy whose link to the decisions is under this share of the strongest carries under 4% of that
# one's information. A few are always kept, since three are needed for one factor.
LEAST_LINK, FEWEST_KEPT = 0.2, 6
# Starting values, and the evidence of foresight, are settled long before this many rows.
MOST_ROWS = 60_000

# The state.
# Standard errors by which a correlation must exceed chance.
CLEAR_Z = 3.5
# The log-likelihood a row that one more coordinate must gain. Large cohorts would otherwise spend
# coordinates on the curvature of a few columns.
LEAST_FACTOR_GAIN = 0.004
# No column's error falls under this share of its variance, which is a few times the binning's.
LEAST_NOISE = 0.02
# Nor under this share of the variance that its bins lose. Two flags that nearly always agree would
# otherwise get likelihoods too steep to train on.
COARSENESS = 0.7
# Training cuts longer histories into windows, since the filter's cost is by the step.
WINDOW = 12
# Small cohorts still get this many updates an epoch.
LEAST_BATCHES = 6
# What settles the weights is the number of updates, so cohorts with more rows get fewer epochs.
ROWS_AN_EPOCH = 40_000
# Direct paths have a Laplace prior that takes about this many standard errors off each.
PATH_SHRINKAGE = 1.0
# The prior standard deviation of the weights that bend a link, in units of the column's own.
BEND_SPREAD = 0.2
# Where a column's curve is flat, its evidence keeps this share of its usual precision. That bounds
# the Newton step of the encoder.
LEAST_SLOPE = 0.05
# The state has a variance near 1, so a mean beyond this comes from a history unlike any other.
STATE_BOUND = 8.0

# Gaps count for no less and no more than this, in median gaps.
GAPS = (0.01, 100.0)

# The two accounts of the decisions.
# Terms are chosen on this many decisions, and their weights are then fitted on all.
MOST_DECISIONS = 20_000
# They are chosen among this many series of the record, those that go best with the decisions.
MOST_SERIES = 48
# The weights that a running score may give to its value of the step before.
FADING = (0.3, 0.5, 0.65, 0.8, 0.9)
# The log-likelihood a decision that terms of the record must add to the state's account. A term
# that moves the log odds by a standard deviation of 0.1 adds about this much.
LEAST_MIXTURE_GAIN = 0.001
# Following the state costs one term by BIC. Its direction costs this for each further coordinate,
# which is three times what one gains by chance.
COORDINATE_PRICE = 1.5
# A clinician whose reading of the record is, step after step, that of the Kalman filter, and fits
# no fixed score, is taken to be 50 times rarer than one who sees the state.
PERFECT_READER_LOG_ODDS = -3.9
# The log odds, 1 in 10, that a treatment's effect on the proxies passes or lags in a way that the
# state does not show.
LAGGING_EFFECT_LOG_ODDS = -2.3
# The filter is trained to forecast without what decisions reveal, and makes up for part of it. So
# about this share is left to be seen in the next covariates.
FORESIGHT_SHARE = 0.7
# Dynamics that are not linear shift the foresight that is measured by about this share of what
# seeing the state would give. It bounds the evidence that a large cohort can supply.
FORESIGHT_ERROR = 0.3
# Log odds from which the correction is made. If nothing is hidden, a log likelihood ratio passes 2
# in at most 2.3% of studies, however informative they are.
CORRECT_FROM = 2.0
# An account's log odds down to which the interval spans its answer: a probability of 5%.
DOUBT_FROM = -3.0
# Neither account is exact. Each may miss this share of what it explains, for the other to find.
MISFIT_SHARE = 0.1
# Standard errors by which the next covariates must bear out the record's terms, for those to count
# as mending the filter and not as a clinician's rule.
MISFIT_Z = 2.0

# The outcome.
# A regression is trusted with this many rows for each column that it does not shrink.
ROWS_A_COLUMN = 10
# A direct path from the past to the outcome is let in as its chi-squared passes this, at two
# standard errors. Until then it keeps this share of its estimate.
DIRECT_CHI_SQUARED, CLOSED_SHARE = 4.0, 0.5
# Where columns keep nothing of their own from step to step, the state holds all that lasts, and the
# model can be trusted. The settings below run from their first value to their second as the
# correlation of what the state leaves runs between these.
OWN_MEMORY = (0.1, 0.4)
# The doubly robust mean and the model's count equally when they are this many standard errors
# apart. Nearer, the model's counts for more, and further, for less and less.
EVEN_GAP = (1.5, 0.5)
# The prior mean and standard deviation of the doubly robust regressions' share in what tells
# patients apart. Pseudo-outcomes update it.
SHAPE_SHARE, SHAPE_SPREAD = (0.25, 0.9), 0.3
# The standard deviation of the correction's relative error that resampling cannot show, since it
# comes from the state's model. The first is from its form. It runs with `OWN_MEMORY`, and has its
# larger value where decisions also follow a rule. The second, over the root of the number of
# patients, is from its weights.
MODEL_ERROR, FILTER_ERROR = (0.1, 0.3), 10.0
# In doubt, this share of the correction counts as a standard error. A 95% interval then always
# reaches 1.4 standard errors past the corrected answer.
DOUBT_SHARE = 0.75
# The correction's sampling error is measured on this many patients, and scaled to the cohort.
MOST_RESAMPLED = 2000
# With `propensity_weighting`, no row counts for more than this.
MOST_WEIGHT = 10.0
# The usual bar for a first-stage F statistic, under which an instrument is weak.
LEAST_STRENGTH = 10.0
