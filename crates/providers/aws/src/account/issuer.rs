//! Checks that the URL of the OIDC issuer, which IAM reads to verify service accounts' tokens,
//! leads to the issuer's bucket.

use windlass_provider::{AccountCheck, Subject};
use windlass_spec::aws::Aws;
use windlass_state::{Store, s3_bucket_region};

use crate::account::failures::unchecked;

/// Returns `None` if the cluster publishes no OIDC issuer.
pub(super) async fn check(aws: &Aws, store: &Store) -> Option<AccountCheck> {
    let issuer = aws.issuer.as_ref()?;
    let bucket = issuer.bucket();
    let url = &issuer.url;
    let check = match s3_bucket_region(bucket, &issuer.region, store.access()).await {
        Ok(Some(region)) if region == issuer.region => AccountCheck::passed(
            Subject::Bucket,
            format!("The issuer {url} names the region of its bucket."),
        ),
        Ok(Some(region)) => AccountCheck::unknown(
            Subject::Bucket,
            format!(
                "The bucket {bucket} is in {region}, so AWS can't read the issuer's keys at {url}."
            ),
            "set another path in spec.serviceAccountIssuerDiscovery.discoveryStore, run a \
             rolling update of the control planes, and restart the pods that use the API",
        ),
        Ok(None) => AccountCheck::unknown(
            Subject::Bucket,
            format!(
                "The bucket {bucket} of discoveryStore does not exist, so no service account can \
                 assume a role."
            ),
            format!("run `aws s3 mb s3://{bucket} --region {}`", issuer.region),
        ),
        Err(error) => unchecked(Subject::Bucket, "The issuer's bucket", &error.into()),
    };
    Some(check)
}
