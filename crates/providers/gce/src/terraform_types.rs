//! The types of Google's provider for Terraform that more than one module must recognise.

pub(crate) const ADDRESS: &str = "google_compute_address";
pub(crate) const FIREWALL: &str = "google_compute_firewall";
pub(crate) const MANAGER: &str = "google_compute_instance_group_manager";
pub(crate) const NAT: &str = "google_compute_router_nat";
pub(crate) const NETWORK: &str = "google_compute_network";
pub(crate) const SUBNET: &str = "google_compute_subnetwork";
pub(crate) const TEMPLATE: &str = "google_compute_instance_template";
pub(crate) const RECORD_SET: &str = "google_dns_record_set";
pub(crate) const RECORD_SETS: &str = "data.google_dns_record_sets";
pub(crate) const ZONES: &str = "data.google_dns_managed_zones";
pub(crate) const CUSTOM_ROLE: &str = "google_project_iam_custom_role";
pub(crate) const ACCOUNT_GRANT: &str = "google_service_account_iam_member";
pub(crate) const BUCKET_GRANT: &str = "google_storage_bucket_iam_member";
pub(crate) const KEY_GRANT: &str = "google_kms_crypto_key_iam_member";
pub(crate) const PROJECT_GRANT: &str = "google_project_iam_member";

/// The types that grant a role to a service account.
pub const GRANT_TYPES: &[&str] = &[ACCOUNT_GRANT, BUCKET_GRANT, KEY_GRANT, PROJECT_GRANT];
/// The API's DNS records, and the data sources that find their zone.
pub(crate) const DNS_TYPES: [&str; 3] = [RECORD_SET, RECORD_SETS, ZONES];

/// Whether the type is a role or the grant of one.
pub(crate) fn is_iam(terraform_type: &str) -> bool {
    terraform_type == CUSTOM_ROLE || GRANT_TYPES.contains(&terraform_type)
}
