//! What an S3 error means to an operator.

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use keelson_core::{Code, Finding, cause_chain};

/// `doing` completes "cannot …".
pub(super) fn explain<E>(doing: String, error: &SdkError<E>) -> Finding
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let cannot = |why: &str| format!("cannot {doing}: {why}");
    let Some(response) = error.raw_response().filter(|response| !response.status().is_success()) else {
        let chain = cause_chain(error);
        // The SDK gives these two only as text.
        return if chain.contains("credentials") && !chain.contains("invalid peer certificate") {
            Finding::error(Code::S3CredentialsMissing, cannot("no S3 credentials could be loaded")).remedy(
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the host a role. For single \
                 sign-on, give the profile `credential_process = aws configure export-credentials --profile NAME`.",
            )
        } else if chain.contains("certificate") {
            Finding::error(Code::S3Untrusted, cannot("the server's certificate is not trusted"))
                .remedy("Give its authority by custom_ca, --s3-ca or AWS_CA_BUNDLE, and use a name that it is valid for.")
        } else {
            Finding::error(Code::S3Unreachable, cannot("S3 does not answer"))
                .remedy("Check the endpoint, the network and any proxy. A server without TLS needs http:// in its endpoint.")
        }
        .evidence(chain);
    };
    let (status, code) = (response.status().as_u16(), error.code().unwrap_or_default());
    let finding = match (status, code, response.headers().get("x-amz-bucket-region")) {
        (_, "NoSuchBucket", _) => Finding::error(Code::S3NoBucket, cannot("the bucket does not exist"))
            .remedy("Create the bucket, or correct its name or the endpoint."),
        (_, "NoSuchUpload", _) => Finding::error(Code::S3UploadAborted, cannot("the upload was aborted by another client"))
            .remedy("Run the command again."),
        (412, ..) | (_, "ConditionalRequestConflict", _) => {
            Finding::error(Code::S3UploadAborted, cannot("another client wrote or deleted it meanwhile"))
                .remedy("Run the command again.")
        }
        (_, "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken", _) => {
            Finding::error(Code::S3CredentialsExpired, cannot("the session token has expired or is not valid"))
                .remedy("Renew the credentials. Variables cannot be renewed in a running sidecar: give it a profile or a role.")
        }
        // A region that has to be enabled answers with a 400 in place of a redirect.
        (301 | 307, _, region)
        | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion", region)
        | (400, "", region @ Some(_)) => {
            Finding::error(Code::S3WrongRegion, cannot("the bucket is in another region")).remedy(format!(
                "Set the region to {}, by the cluster file, --s3-region or AWS_REGION.",
                region.unwrap_or("the bucket's")
            ))
        }
        (_, "BadDigest" | "XAmzContentSHA256Mismatch" | "IncompleteBody" | "RequestTimeout", _) => {
            Finding::error(Code::S3Failed, cannot("the data did not reach S3 whole"))
                .remedy("Check the network and any proxy, and run the command again.")
        }
        (_, code, _) if code.starts_with("KMS.") => Finding::error(Code::S3Denied, cannot("the KMS key cannot be used"))
            .remedy("Check that the key exists and is enabled, and allow kms:GenerateDataKey and kms:Decrypt on it."),
        (507, ..) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded", _) => {
            Finding::error(Code::S3Failed, cannot("the bucket is full"))
                .remedy("Raise its quota, or keep less. A versioned bucket frees space only by a lifecycle rule.")
        }
        (429 | 500 | 502..=504, ..) => Finding::error(Code::S3Failed, cannot("S3 is failing or overloaded"))
            .remedy("Check the server and any proxy, and run the command again."),
        (_, "RequestTimeTooSkewed", _) => Finding::error(Code::S3Denied, cannot("this clock and the server's disagree"))
            .remedy("Set the clocks, by NTP."),
        (401 | 403, ..) => Finding::error(Code::S3Denied, cannot("access is denied"))
            .remedy("Check the keys, and that they may list, get, put and delete objects, and list and abort multipart uploads."),
        (400 | 404 | 405, "" | "InvalidBucketName" | "InvalidURI" | "MethodNotAllowed" | "NoSuchKey" | "NotFound", _) => {
            Finding::error(Code::S3Failed, cannot("S3 does not know this address"))
                .remedy("Check the endpoint, its scheme and the bucket's name, or set the addressing style.")
        }
        _ => Finding::error(Code::S3Failed, cannot("S3 refused the request")).remedy("Act on the server's answer above."),
    };
    finding.evidence(format!("HTTP {status} {code} {}", error.message().unwrap_or_default()).trim_end())
}
