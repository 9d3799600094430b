//! Opening a connection to a server, and saying what stands in the way.

use crate::backend::servers::url::{Scheme, ServerUrl};
use crate::backend::tls::TlsFiles;
use crate::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use socket2::{SockRef, Socket, TcpKeepalive};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

/// For each of a name's addresses, and for the handshake.
const TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(1));
/// TLS 1.3 refuses a client's certificate only after the handshake, and a proxy may accept only to close.
const TRIAL: Duration = Duration::from_millis(50);

pub(in crate::backend::servers) trait Stream:
    AsyncRead + AsyncWrite + Send + Unpin
{
}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(in crate::backend::servers) struct Connection {
    pub(super) stream: Box<dyn Stream>,
    /// The socket under it.
    pub(super) socket: Socket,
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.map_err(Error::cannot(format!("read {}", path.display())))?;
    if certificates.is_empty() {
        return Err(Error::Failure(format!("{} has no certificate in PEM form", path.display())));
    }
    Ok(certificates)
}

/// Reads the certificates, if any of the servers needs them.
pub(in crate::backend::servers) fn tls_connector(
    files: &TlsFiles,
    servers: &[ServerUrl],
) -> Result<Option<TlsConnector>> {
    if servers.iter().all(|url| url.scheme != Scheme::Tls) {
        return Ok(None);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &files.ca {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(Error::Failure(
            "there is no certificate to trust; give one in `tls_ca`, or install ca-certificates".into(),
        ));
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder =
        builder.with_safe_default_protocol_versions().expect("the provider has them").with_root_certificates(roots);
    let config = match &files.identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => {
            // The cause might quote the file.
            let refusal = |_| Error::Failure(format!("cannot read a private key in PEM form from {}", key.display()));
            let key = PrivateKeyDer::from_pem_file(key).map_err(refusal)?;
            builder
                .with_client_auth_cert(certificates(certificate)?, key)
                .map_err(Error::cannot("use `tls_cert` with `tls_key`"))?
        }
    };
    Ok(Some(Arc::new(config).into()))
}

/// Adds what mends the commonest failures of TLS.
pub(super) fn explain(error: &io::Error) -> String {
    let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; give its issuer's certificate in `tls_ca`"
        }
        Some(rustls::Error::AlertReceived(_)) => "; it may want another `tls_cert`",
        Some(rustls::Error::InvalidMessage(_)) => "; it may not speak TLS on this port",
        _ => "",
    };
    format!("{error}{remedy}")
}

async fn in_time<T>(attempt: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, attempt).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

async fn connect_tcp(url: &ServerUrl) -> Result<TcpStream, String> {
    let port = url.port.expect("only a UDP server may have no port");
    let addresses = tokio::net::lookup_host((url.host.as_str(), port)).await;
    let mut cause = "its name has no address".to_owned();
    for address in addresses.map_err(|error| format!("its name cannot be resolved: {error}"))? {
        match in_time(TcpStream::connect(address)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => cause = format!("it cannot be connected to: {error}"),
        }
    }
    Err(cause)
}

pub(in crate::backend::servers) async fn connect(
    url: &ServerUrl,
    tls: Option<&TlsConnector>,
) -> Result<Connection, String> {
    let tcp = connect_tcp(url).await?;
    let set_up = |socket: SockRef<'_>| {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEP_ALIVE)?;
        socket.try_clone()
    };
    let socket = set_up(SockRef::from(&tcp)).map_err(|error| format!("its socket cannot be set up: {error}"))?;
    let mut stream: Box<dyn Stream> = match tls.filter(|_| url.scheme == Scheme::Tls) {
        None => Box::new(tcp),
        Some(tls) => {
            let name = ServerName::try_from(url.host.clone()).expect("the config has checked it");
            Box::new(in_time(tls.connect(name, tcp)).await.map_err(|error| format!("TLS fails: {}", explain(&error)))?)
        }
    };
    match timeout(TRIAL, stream.read(&mut [0; 1])).await {
        Ok(Ok(0)) => Err("it closes each connection at once".into()),
        Ok(Err(error)) => Err(format!("it ends each connection at once: {}", explain(&error))),
        _ => Ok(Connection { stream, socket }),
    }
}
